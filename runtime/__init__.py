"""Generation: the engine, its decode loop, the planner and the live probe."""
