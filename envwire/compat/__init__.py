"""The makers of other libraries, so that a script changes one line. See docs/integrations.md."""
