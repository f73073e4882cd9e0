"""Reading and writing checkpoints. docs/checkpoints.md describes them."""
