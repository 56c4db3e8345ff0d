"""PPO for Atari in JAX, in one file, on EnvPool's interface. A whole rollout is one `lax.scan`.

With `import envpool` in place of envwire's import, the same script runs on EnvPool.
"""

import argparse
import time

import jax
import jax.numpy as jnp

from envwire.compat import envpool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="Pong-v5")
for name, default in {"num-envs": 8, "num-steps": 128, "updates": 10_000, "noop-max": 30}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
GAMMA, LAMBDA, CLIP, LEARNING_RATE, EPOCHS, MINIBATCHES = 0.99, 0.95, 0.1, 2.5e-4, 4, 4

envs = envpool.make(
    args.env_id,
    env_type="gym",
    num_envs=args.num_envs,
    episodic_life=True,
    reward_clip=True,
    noop_max=args.noop_max,
    seed=1,
)
handle, recv, send, step = envs.xla()


def init_layers(key):
    """Return (weights, bias) for three convolutions, a hidden layer, the policy and the value."""
    shapes = [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136)]
    shapes += [(int(envs.action_space.n), 512), (1, 512)]
    gains, keys = [2**0.5] * 4 + [0.01, 1], jax.random.split(key, 6)
    return [
        (jax.nn.initializers.orthogonal(gain, 0)(key, shape), jnp.zeros(shape[0]))
        for shape, gain, key in zip(shapes, gains, keys, strict=True)
    ]


def network(layers, obs):
    """Return the actions' log-probabilities, and the value."""
    x = obs / 255
    for (weights, bias), stride in zip(layers, (4, 2, 1), strict=False):
        x = jax.nn.relu(jax.lax.conv(x, weights, (stride, stride), "VALID") + bias[:, None, None])
    x = jax.nn.relu(x.reshape(len(x), -1) @ layers[3][0].T + layers[3][1])
    logits, value = (x @ weights.T + bias for weights, bias in layers[4:])
    return jax.nn.log_softmax(logits), value[:, 0]


def log_prob_of(log_probs, actions):
    return jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0]


@jax.jit
def rollout(layers, handle, obs, key):
    """Play `num_steps` steps. Return the handle, the last observation, a batch, and the points."""

    def one_step(carry, key):
        handle, obs = carry
        log_probs, value = network(layers, obs)
        actions = jax.random.categorical(key, log_probs)
        handle, (next_obs, reward, terminated, truncated, info) = step(handle, actions)
        sample = obs, actions, log_prob_of(log_probs, actions)
        return (handle, next_obs), (sample, value, reward, terminated | truncated, info["reward"])

    def gae_step(carry, outcome):
        (advantage, next_value), (value, reward, done) = carry, outcome
        advantage = reward - value + GAMMA * ~done * (next_value + LAMBDA * advantage)
        return (advantage, value), advantage

    keys = jax.random.split(key, args.num_steps)
    (handle, obs), (samples, *outcomes, scores) = jax.lax.scan(one_step, (handle, obs), keys)
    last = network(layers, obs)[1]
    _, advantages = jax.lax.scan(gae_step, (0 * last, last), outcomes, reverse=True)
    batch = *samples, advantages, advantages + outcomes[0]
    return handle, obs, [x.reshape(-1, *x.shape[2:]) for x in batch], scores.sum()


def ppo_loss(layers, obs, actions, old_log_probs, advantages, returns):
    log_probs, values = network(layers, obs)
    ratios = jnp.exp(log_prob_of(log_probs, actions) - old_log_probs)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    objective = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    entropies = -(jnp.exp(log_probs) * log_probs).sum(1)
    return (0.25 * (values - returns) ** 2 - objective - 0.01 * entropies).mean()


@jax.jit
def learn(layers, adam, minibatch):
    """Take one Adam step with clipped gradients. `adam` holds the two moments and the count."""
    loss, gradients = jax.value_and_grad(ppo_loss)(layers, *minibatch)
    norm = jnp.sqrt(sum((each**2).sum() for each in jax.tree.leaves(gradients)))
    gradients = jax.tree.map(lambda g: g * jnp.minimum(1, 0.5 / norm), gradients)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, adam[0], gradients)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g**2, adam[1], gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999 ** (count := adam[2] + 1)) / (1 - 0.9**count)
    layers = jax.tree.map(lambda w, m, s: w - rate * m / (s**0.5 + 1e-5), layers, means, squares)
    return layers, (means, squares, count), loss


key = jax.random.key(1)
layers = init_layers(key)
adam = (*[jax.tree.map(jnp.zeros_like, layers)] * 2, jnp.zeros(()))
obs, began = envs.reset()[0], time.perf_counter()
for update in range(1, args.updates + 1):
    key, acting, *shuffles = jax.random.split(key, 2 + EPOCHS)
    handle, obs, batch, points = rollout(layers, handle, obs, acting)
    for shuffle in shuffles:
        for rows in jax.random.permutation(shuffle, len(batch[0])).reshape(MINIBATCHES, -1):
            layers, adam, loss = learn(layers, adam, [each[rows] for each in batch])
    rate = update * len(batch[0]) / (time.perf_counter() - began)
    print(f"update {update}: points {points:g}, loss {loss:.6f}; {rate:.0f} steps/s")
envs.close()
