"""Finding a checkpoint's files and reading its weights without running any code from them."""
