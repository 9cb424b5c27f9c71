"""The simulator's own error."""


class SimulationError(RuntimeError):
    """The kernel did something that the simulator cannot run, or that is undefined on a GPU."""
