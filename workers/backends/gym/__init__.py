"""Any Gymnasium env.

Read `backend`. Its snapshots are an `episode_log`, and what `edits` and `edited_attributes` keep
of `set_attr` and `call`.
"""
