"""From runs to what trainers read, and from a trainer back to the engine."""
