"""Generation: the engine, its scheduler and proposers, and what measures them."""
