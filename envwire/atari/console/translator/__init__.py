"""The translator, which compiles one ROM's 6507 code to native machine code.

Code that it does not find is left to the interpreter.

- `profile` plays the game briefly, and records which addresses run.
- `discovery` follows the control flow from those addresses.
- `blocks` generates LLVM code for the instructions, and `accesses` for their reads and writes.
  `wait_loops` skips loops that only pass time.
- `translation` compiles and caches the result. `background` does so in a helper process.
"""
