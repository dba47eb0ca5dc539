"""Running a program so that nothing that it starts outlives it, or the engine."""
