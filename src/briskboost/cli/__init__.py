"""The `briskboost` command. docs/command-line.md is its manual."""
