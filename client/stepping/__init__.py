"""What a pool does between checking a call and returning from it. See docs/step-path.md.

Read `core`, which both kinds of pool hold, and then follow a step:

- `episodes` starts and finishes it through a `stepper`, and deals with faults. The pool has either
  the `reference_stepper` or the `compiled_stepper`, which also needs `observation_memory`.
- `results` builds what the call returns, in the arrays that `output` provides.

`cloning` is built on the same parts. `call_guard` notices interrupted calls, and `in_flight`
tracks the steps between `send` and `recv`.
"""
