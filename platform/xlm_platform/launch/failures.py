"""The ways in which workers fail, beside a user's mistake."""


class WorkersLost(RuntimeError):
    """A worker or its node has gone, or could not reach the others. New workers may well succeed."""


class GaveUp(RuntimeError):
    """The workers were lost more often in a row than cluster.restarts allows."""


class WorkerBug(RuntimeError):
    """A worker raised an exception that nobody expected. The message is its traceback."""
