"""A console's stored states. Both emulators use this, and it needs neither llvmlite nor ALE.

`state` is what is stored, with the `chance` that resets draw on. `format2` stores it in a few
kilobytes. `format1` is ALE's own serialization, whose layout is in `ale_fields` and whose meaning
is in `ale_machine`, with both screens in full.
"""
