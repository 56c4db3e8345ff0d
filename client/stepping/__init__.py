"""What a pool does between checking a call and returning from it.

Read `core`, which both pools hold. `episodes`, `rollouts` and `cloning` submit requests to the
`engine`; `results` and `output` build what is returned; `call_guard` frames each call. `quick`,
`delivery` and `usual_step` do a step with compiled code and shared memory instead.
"""
