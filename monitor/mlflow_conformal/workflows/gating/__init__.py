"""The parts of the promotion gate: its policy, evidence, checks and decision."""
