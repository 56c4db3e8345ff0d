"""A pytest suite that checks a worker against the rules of docs/protocol.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import msgpack
import numpy as np
import pytest
import zmq
from gymnasium.spaces import Discrete

from envwire.protocol import codec, limits, rows
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.testing.probe import ENVS, FRAMES, GENERATION, Probe, connect_probe


class WorkerCompliance:
    """A pytest suite that checks a worker against the wire protocol.

    Subclass it under a name that begins with `Test`, and define a fixture `worker_address` that
    gives the address of a worker or of a server. With a server, set `env` too: each test then
    launches a new worker. Each test's name states the rule that it checks. [Checking a
    worker](testing.md#checking-a-worker) has an example.

    The worker must be able to host two single-agent envs at once, whose episodes depend only on the
    seed and the actions. Tests of a capability that the worker does not offer are skipped.
    """

    env: ClassVar[str | None] = None  # The env's name. By default, the env that the worker offers.
    options: ClassVar[dict[str, Any]] = {}  # Options for the env.
    timeout_s: ClassVar[float] = 60.0  # How long to wait for each reply.

    @pytest.fixture
    def unopened(self, worker_address: str) -> Iterator[Probe]:
        """Connect to the worker, without opening any env.

        Args:
            worker_address: The fixture that you define.

        Yields:
            A probe: the low-level client through which the tests talk to the worker.
        """
        with connect_probe(worker_address, self.env, self.options, self.timeout_s) as probe:
            yield probe

    @pytest.fixture
    def worker(self, unopened: Probe) -> Probe:
        """Open two envs in the worker.

        Args:
            unopened: The fixture of that name.

        Returns:
            The same probe.
        """
        unopened.open()
        return unopened

    # Messages

    def test_hello_needs_no_token(self, unopened: Probe) -> None:
        welcome = unopened.send(m.Hello(version=1), token=b"")
        assert (type(welcome), welcome.role, welcome.version) == (m.Welcome, "worker", 1)

    def test_newer_client_is_offered_the_workers_own_version(self, unopened: Probe) -> None:
        assert 1 <= unopened.ask(m.Hello(version=1_000_000)).version < 1_000_000

    def test_version_below_one_is_refused(self, unopened: Probe) -> None:
        assert unopened.refusal(m.Hello(version=0)) == ErrorCode.VERSION_MISMATCH

    def test_unknown_keys_are_ignored(self, unopened: Probe) -> None:
        header = {"type": "Hello", "id": 1, "version": 1, "added_later": [1, 2]}
        assert type(unopened.exchange([msgpack.packb(header)]).message) is m.Welcome

    def test_illegible_message_is_answered_with_id_zero(self, unopened: Probe) -> None:
        for header in (b"\xc1", msgpack.packb([1]), msgpack.packb({"type": "Ping"})):
            reply, id, *_ = unopened.exchange([header])
            assert (type(reply), reply.code, id) == (m.Error, ErrorCode.PROTOCOL, 0)
        unopened.ask(m.Hello(version=1))

    def test_unknown_type_or_bad_field_is_answered_with_its_id(self, unopened: Probe) -> None:
        for header in ({"type": "Dance"}, {"type": "Hello"}, {"type": "Hello", "version": "1"}):
            reply, id, *_ = unopened.exchange([msgpack.packb(header | {"id": 7})])
            assert (type(reply), reply.code, id) == (m.Error, ErrorCode.PROTOCOL, 7)

    def test_request_for_a_server_is_refused(self, worker: Probe) -> None:
        assert worker.refusal(m.Launch(workers=[m.Order(envs=1)])) == ErrorCode.BAD_REQUEST

    # Sessions

    # Many tests use `expect_unchanged`. It resets both envs before its block, and afterward checks
    # that one env (0 by default) still plays as it would have without the block.

    def test_reply_echoes_the_generation_and_any_higher_id(self, worker: Probe) -> None:
        worker.last_id = 2**62
        worker.ask(m.Ping())

    def test_repeated_id_is_refused_and_not_applied(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            assert worker.refusal(worker.step_request(), id=worker.last_id) == ErrorCode.BAD_REQUEST

    def test_other_generation_is_refused_and_not_applied(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            for other in (GENERATION - 1, GENERATION + 1):
                refusal = worker.refusal(worker.step_request(), generation=other)
                assert refusal == ErrorCode.BAD_REQUEST

    def test_other_token_is_denied_and_not_applied(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            for token in (b"", b"another session"):
                assert worker.refusal(worker.step_request(), token=token) == ErrorCode.DENIED

    def test_second_client_cannot_open_a_worker_in_use(self, worker: Probe) -> None:
        with worker.expect_unchanged(), worker.second_connection(same_session=False) as rival:
            assert rival.refusal(rival.open_request()) in (ErrorCode.BUSY, ErrorCode.DENIED)

    def test_session_goes_on_over_a_new_connection(self, worker: Probe) -> None:
        with worker.expect_unchanged(), worker.second_connection(same_session=True) as owner:
            owner.ask(m.Ping())

    def test_close_is_answered(self, worker: Probe) -> None:
        # Use a plain ZeroMQ socket. The probe's socket is set not to reconnect, and such a socket
        # can drop a reply if the sender exits right after sending it.
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.ipv6 = 0, ":" in worker.lease.address.host
            dealer.connect(str(worker.lease.address))
            dealer.send_multipart(worker.encode(m.Close()))
            assert dealer.poll(int(1000 * worker.timeout_s)), "no answer"
            assert type(codec.decode(dealer.recv_multipart()).message) is m.Done
        if worker.lease.number:  # Only a worker that a server launched has a number.
            worker.timeout_s = 0.01  # It has exited, so the fixture's Close gets no reply.

    # Opening

    def test_fields_follow_from_the_spaces(self, unopened: Probe) -> None:
        opened = unopened.open()  # `open` checks the row's fields against the spaces.
        assert opened.envs[0].identity == opened.envs[1].identity != ""

    def test_env_request_before_open_is_refused(self, unopened: Probe) -> None:
        refusal = unopened.refusal(m.Reset(envs=[0], seeds=[0]))
        assert refusal in (ErrorCode.BAD_REQUEST, ErrorCode.DENIED)

    def test_unknown_env_is_refused_and_worker_stays_usable(self, unopened: Probe) -> None:
        unknown = m.Open(envs=[m.EnvSpec(kind="gym", name="NoSuchEnv-v0")])
        assert unopened.refusal(unknown) in (ErrorCode.BAD_REQUEST, ErrorCode.DENIED)
        unopened.open()

    def test_open_drops_the_earlier_envs_and_their_memory(self, worker: Probe) -> None:
        worker.reset(0)
        step = worker.step_request()
        worker.open(share=False)
        assert worker.refusal(step) == ErrorCode.NEEDS_RESET
        worker.reset(0)

    def test_share_without_waiting_memory_is_refused(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            assert worker.refusal(m.Share()) == ErrorCode.BAD_REQUEST

    def test_rows_are_the_same_bytes_on_every_transport(self, worker: Probe) -> None:
        worker.reset(1)
        expected = worker.play()
        worker.open(share=False)
        worker.reset(1)
        assert worker.play() == expected

    # Episodes

    def test_step_before_reset_is_refused_and_moves_no_other_env(self, worker: Probe) -> None:
        worker.reset(1, [0])
        expected = worker.play()
        worker.reset(1, [0])
        assert worker.refusal(worker.step_request()) == ErrorCode.NEEDS_RESET
        assert worker.play() == expected

    def test_reset_clears_reward_and_flags(self, worker: Probe) -> None:
        worker.reset(0)
        worker.play()
        worker.reset(None)
        assert (worker.field("reward"), worker.ended()) == (0, False)

    def test_seeded_reset_forgets_all_history(self, worker: Probe) -> None:
        for seed in (0, limits.MAX_SEED):
            worker.reset(seed, [0])
            expected = [worker.row(), *worker.play(20)]
            worker.reset(None, [0])
            worker.play()
            worker.reset(seed, [0])
            assert [worker.row(), *worker.play(20)] == expected

    def test_results_do_not_depend_on_position_or_batching(self, worker: Probe) -> None:
        worker.reset(2)
        worker.ask(worker.step_request([0]))
        alone = worker.row()
        worker.reset(2)
        worker.ask(worker.step_request())
        assert worker.row(0) == worker.row(1) == alone

    def test_envs_that_are_not_listed_stay_as_they_are(self, worker: Probe) -> None:
        for listed, other in (ENVS, ENVS[::-1]):
            with worker.expect_unchanged(other):
                worker.play(env=listed)
                worker.reset(9, [listed])

    def test_ended_env_is_not_stepped_or_reset_unasked(self, unopened: Probe) -> None:
        self._play_to_the_end(unopened)
        assert unopened.refusal(unopened.step_request([0])) == ErrorCode.NEEDS_RESET
        unopened.reset(None)
        unopened.ask(unopened.step_request())

    def test_envs_must_ascend_within_range(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            for envs in ([], [1, 0], [0, 0], [0, 2], [-1, 0]):
                request = m.Reset(envs=envs, seeds=[1] * len(envs))
                assert worker.refusal(request) == ErrorCode.BAD_REQUEST

    def test_bad_seeds_are_refused_before_any_env_is_reset(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            for seeds in ([1], [1, 2, 3], [1, -1]):
                assert worker.refusal(m.Reset(envs=[0, 1], seeds=[*seeds])) == ErrorCode.BAD_REQUEST

    def test_bad_actions_are_refused_before_any_env_moves(self, worker: Probe) -> None:
        with worker.expect_unchanged():
            good, space = worker.step_request().actions, worker.schema.action_space
            bad = [[], good * 2, [leaf[:1] for leaf in good], [leaf[..., None] for leaf in good]]
            if isinstance(space, Discrete):
                bad.append([good[0].copy()])
                bad[-1][0][1] = space.start + space.n
            for actions in bad:
                request = m.Step(envs=[0, 1], actions=actions)
                assert worker.refusal(request) == ErrorCode.BAD_REQUEST

    def test_refuse_turns_down_exactly_what_the_mask_forbids(self, unopened: Probe) -> None:
        worker = unopened
        worker.open(illegal_action="refuse")
        # `expect_unchanged` plays legal actions before and after the block, and so also checks that
        # those are accepted.
        with worker.expect_unchanged():
            mask = worker.field("mask", 1)[0] if "mask" in worker.rows.fields else np.ones(0, bool)
            for forbidden in np.flatnonzero(~mask)[:3]:
                step = worker.step_request()
                step.actions[0][1] = forbidden + getattr(worker.schema.action_space, "start", 0)
                assert worker.refusal(step) == ErrorCode.BAD_REQUEST

    # Capabilities

    def test_clone_before_reset_fails_for_that_env_only(self, worker: Probe) -> None:
        self._require(worker, "clone")
        worker.reset(0, [1])
        reply = worker.ask(m.CloneState(envs=[0, 1]), may_fail=True)
        assert [(f.env, f.code) for f in reply.failures] == [(0, ErrorCode.NEEDS_RESET)]
        assert [state is None for state in reply.states] == [True, False]

    def test_clone_changes_nothing(self, worker: Probe) -> None:
        self._require(worker, "clone")
        with worker.expect_unchanged():
            worker.ask(m.CloneState(envs=[0, 1]))

    @pytest.mark.parametrize("turns", [0, 7])
    def test_restored_state_continues_alike_in_a_new_env(self, worker: Probe, turns: int) -> None:
        self._require(worker, "clone")
        worker.reset(3)
        worker.play(turns)
        check, states = worker.field("check"), worker.ask(m.CloneState(envs=[0])).states
        expected = self._play_across_a_reset(worker, 0)
        worker.ask(m.RestoreState(envs=[1], states=states))
        assert worker.field("check", 1) == check
        assert self._play_across_a_reset(worker, 1) == expected

    def test_restore_needs_no_reset_first(self, worker: Probe) -> None:
        self._require(worker, "clone")
        worker.reset(3, [0])
        worker.ask(m.RestoreState(envs=[1], states=worker.ask(m.CloneState(envs=[0])).states))
        assert worker.play(env=1) == worker.play(env=0)

    def test_foreign_state_fails_for_that_env_only_and_harms_none(self, worker: Probe) -> None:
        self._require(worker, "clone")
        with worker.expect_unchanged():
            (good,) = worker.ask(m.CloneState(envs=[1])).states
            for bad in (np.zeros(0, np.uint8), np.full(300, 7, np.uint8), good[: len(good) // 2]):
                reply = worker.ask(m.RestoreState(envs=[0, 1], states=[bad, good]), may_fail=True)
                assert [(f.env, f.code) for f in reply.failures or ()] == [(0, ErrorCode.BAD_STATE)]

    def test_rollout_equals_single_steps_up_to_the_episodes_end(self, unopened: Probe) -> None:
        self._require(unopened, "rollout")
        steps, expected = self._play_to_the_end(unopened)
        steps.append(steps[-1])  # A step past the episode's end, which must not be played.
        unopened.reset(4)
        leaves = [np.stack(leaf, 1) for leaf in zip(*(s.actions for s in steps), strict=True)]
        (trace,) = unopened.ask(m.Rollout(envs=[0], actions=leaves)).trace
        assert [bytes(row) for row in trace] == expected
        assert unopened.row() == expected[-1]

    def test_render_answers_for_each_env_and_changes_nothing(self, worker: Probe) -> None:
        self._require(worker, "render")
        with worker.expect_unchanged():
            assert len(worker.ask(m.Render(envs=[0, 1])).values) == 2

    def test_unknown_attribute_fails_and_changes_nothing(self, worker: Probe) -> None:
        self._require(worker, "call")
        with worker.expect_unchanged():
            reply = worker.send(m.Call(envs=[0, 1], name="no_such_attribute"))
            failures = [reply] if type(reply) is m.Error else reply.failures or []
            assert failures
            assert all(failure.code >= ErrorCode.BAD_REQUEST for failure in failures)

    def _require(self, worker: Probe, capability: str) -> None:
        if capability not in worker.capabilities:
            pytest.skip(f"The worker does not offer {capability!r}.")

    def _play_across_a_reset(self, worker: Probe, env: int) -> list[bytes]:
        played = worker.play(env=env)
        worker.reset(None, [env])
        return [*played, worker.row(env), *worker.play(env=env)]

    def _play_to_the_end(self, worker: Probe) -> tuple[list[m.Step], list[bytes]]:
        """Open the envs, and play one whole episode of env 0 from seed 4.

        Return the steps that were sent, and the row after each.
        """
        worker.open(max_episode_frames=10 * FRAMES if worker.is_atari else None)
        worker.reset(4)
        steps: list[m.Step] = []
        played = []
        while not worker.ended():
            if len(steps) == rows.rollout_limit(worker.schema.row, 1) - 1:
                pytest.skip(f"The episode is longer than {len(steps)} steps.")
            steps.append(worker.step_request([0], len(steps)))
            worker.ask(steps[-1])
            played.append(worker.row())
        return steps, played
