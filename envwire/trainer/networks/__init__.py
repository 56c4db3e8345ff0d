"""The models.

Read `agent`, which joins `encoders` and `heads`, and normalises by running `moments`. `weights`
moves its tensors into and out of a checkpoint, and `policy` plays a saved agent.
"""
