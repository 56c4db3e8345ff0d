"""A worker for thrust-rl's Rust client. docs/other-languages.md has its format and its settings."""
