"""The one way in which tests reach into an engine."""


def core_of(engine):
    return engine._core


def scheduler_of(engine):
    return core_of(engine).scheduler
