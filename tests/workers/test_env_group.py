"""EnvGroup knows only `Backend`: a new kind of env needs a subclass and an entry in the catalog."""

import ast
import inspect
import struct
import zlib

import numpy as np
import pytest
from gymnasium import spaces

import envwire
from envwire.protocol import messages as m
from envwire.protocol.errors import DeniedError, ErrorCode, SnapshotError, UsageError
from envwire.testing import worker_thread
from envwire.workers import env_group
from envwire.workers.backends import catalog
from envwire.workers.backends.base import Backend
from envwire.workers.backends.catalog import Catalog
from envwire.workers.backends.formats import SpacesFormat
from envwire.workers.env_group import EnvGroup

DOWN, UP, FALL = range(3)
STATE = struct.Struct("<qq")


class Ladder(Backend):
    """Neither a console nor a Gymnasium env. Its stride can be set, but never set back."""

    def __init__(self, spec, request, permissions):
        self.description = m.Description(name="ladder", identity="ladder:1")
        self.height, self.rung, self.stride = spec.options.get("height", 100), 0, 1

    def format(self):
        seen = spaces.Box(0, self.height, (1,), np.int64)
        return SpacesFormat(observation_space=seen, action_space=spaces.Discrete(3))

    def bind(self, rows, index):
        self.row = rows.of(index)

    def reset(self, request, position):
        self.stand_on(request.seeds[position] or 0)

    def allows(self, action):
        return action != (DOWN,) or self.rung > 0

    def step(self, action):
        if action == (FALL,):
            raise RuntimeError("fell off")
        self.stand_on(self.rung + (self.stride if action == (UP,) else -1))

    def stand_on(self, rung):
        self.rung, self.running = rung, rung < self.height
        self.row["obs0"][0], self.row["terminated"][0] = rung, not self.running
        self.row["mask"][0] = [self.allows((action,)) for action in (DOWN, UP, FALL)]
        self.row["check"][()] = zlib.crc32(self.clone())

    def clone(self):
        return STATE.pack(self.rung, self.stride)

    def can_restore(self, state, permissions):
        if len(state) != STATE.size:
            raise SnapshotError("This is no state of a ladder.")
        _, stride = STATE.unpack(state)
        if stride != 1:
            permissions.check_attribute("stride")
        return self.stride in (1, stride)

    def restore(self, state, seed):
        rung, stride = STATE.unpack(state)
        self.set_attr("stride", stride)
        self.stand_on(rung)

    def inherit(self, broken):
        self.stride = broken.stride

    def set_attr(self, name, value):
        self.stride = max(self.stride, value)

    def render(self):
        return "#" * self.rung


@pytest.fixture(autouse=True)
def entry(monkeypatch):
    monkeypatch.setitem(catalog.BUILDERS, ("gym", "ladder"), Ladder)


def ladder(**options):
    return m.EnvSpec(kind="gym", name="ladder", options=options)


def started(illegal_action="allow", attributes=("stride",)):
    request = m.Open(envs=[ladder(), ladder()], illegal_action=illegal_action)
    group = EnvGroup(request, Catalog(envs=("ladder",), attributes=attributes), 0)
    group.handle(m.Reset(envs=[0, 1], seeds=[0, 10]))
    return group


def step(group, *actions):
    return group.handle(m.Step(envs=[0, 1], actions=[np.array(actions)]))


def restore(group, state):
    return group.handle(m.RestoreState(envs=[0], states=[np.frombuffer(state, np.uint8)]))


def rungs(group):
    return [len(picture) for picture in group.handle(m.Render(envs=[0, 1])).values]


def test_a_pool_plays_and_restores_a_new_kind_of_env():
    with worker_thread("ladder") as address, envwire.make("ladder", 2, address=address) as pool:
        assert pool.single_action_space == spaces.Discrete(3)
        assert pool.reset(seed=3)[0].tolist() == [[3], [4]]
        snapshots = pool.clone_state()
        assert pool.step([DOWN, UP])[0].tolist() == [[2], [5]]
        assert pool.restore_state(snapshots[::-1])[0].tolist() == [[4], [3]]


def test_the_operators_lists_cover_a_new_kind():
    Catalog(envs=("ladder",)).check()
    with pytest.raises(DeniedError, match="not served"):
        EnvGroup(m.Open(envs=[ladder()]), Catalog(), 0)
    with pytest.raises(DeniedError, match="--allow-option"):
        EnvGroup(m.Open(envs=[ladder(height=5)]), Catalog(envs=("ladder",)), 0)


@pytest.mark.parametrize(
    "specs",
    [
        [ladder(), ladder(height=5)],
        [ladder(), m.EnvSpec(kind="mock", name="mock")],
        [m.EnvSpec(kind="mock", name="mock"), m.EnvSpec(kind="gym", name="CartPole-v1")],
        [m.EnvSpec(kind=m.MULTI_AGENT, name="mock", options={"seats": seats}) for seats in (1, 2)],
    ],
)
def test_envs_of_different_formats_share_no_group(specs):
    with pytest.raises(UsageError, match="differ in their spaces"):
        EnvGroup(m.Open(envs=specs), Catalog(trusting=True), 0)


def test_the_format_checks_actions():
    group = started()
    step(group, UP, UP)
    step(group, UP, DOWN)
    with pytest.raises(UsageError, match="outside"):
        step(group, UP, 3)
    assert rungs(group) == [2, 10]


def test_an_action_that_the_back_end_forbids_is_refused_or_ends_a_rollout():
    group = started("refuse")
    with pytest.raises(UsageError, match="not legal"):
        step(group, DOWN, DOWN)
    assert rungs(group) == [0, 10]
    result = group.handle(m.Rollout(envs=[0, 1], actions=[np.array([[UP, DOWN, DOWN]] * 2)]))
    assert [len(played) for played in result.trace] == [2, 3]


def test_a_rebuilt_env_inherits_from_the_broken_one_at_a_reset():
    group = started()
    group.handle(m.SetAttr(envs=[0], name="stride", values=[5]))
    assert [failure.code for failure in step(group, FALL, UP).failures] == [ErrorCode.STEP_ERROR]
    group.handle(m.Reset(envs=[0], seeds=[0]))
    step(group, UP, UP)
    assert rungs(group) == [5, 12]


def test_a_state_that_an_instance_cannot_take_goes_to_a_new_one():
    group = started()
    group.handle(m.SetAttr(envs=[0], name="stride", values=[5]))
    assert restore(group, STATE.pack(7, 1)).failures is None
    step(group, UP, UP)
    assert rungs(group) == [8, 11]


@pytest.mark.parametrize(
    ("state", "code"), [(STATE.pack(7, 5), ErrorCode.DENIED), (b"junk", ErrorCode.BAD_STATE)]
)
def test_a_refused_state_changes_nothing(state, code):
    group = started(attributes=())
    assert [failure.code for failure in restore(group, state).failures] == [code]
    step(group, UP, UP)
    assert rungs(group) == [1, 11]


def test_env_group_imports_no_concrete_back_end():
    imported = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(inspect.getsource(env_group)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    modules = {name.split(".")[3] for name in imported if ".backends." in name}
    assert modules <= {"actions", "base", "catalog", "formats"}
