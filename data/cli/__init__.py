"""What goes into and comes out of a script: flags, prompts, logs and reports."""
