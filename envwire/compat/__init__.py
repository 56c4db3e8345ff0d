"""Drop-in replacements for other libraries' env constructors, backed by a pool.

Each public module is named after the library whose interface it offers. `adapters` holds the
classes that they return. docs/integrations.md and docs/porting.md show how to switch a script.
"""
