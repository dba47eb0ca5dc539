"""The task-app contract of synth-ai, in its 0.2.14 and 0.4.12 forms, for any environment."""
