"""What a rank counts, and reports twice a second, so that the supervisor can notice a hang and name its cause."""

from worldreel.engine.link.messages import Pulse


class Progress:
    def __init__(self) -> None:
        self._layers = 0
        self._steps = 0

    def ran_layer(self) -> None:
        self._layers += 1

    def took_step(self) -> None:
        """A step is a command finished or an exchange begun. Every rank takes the same steps in the same order."""
        self._steps += 1

    def pulse(self) -> Pulse:
        return Pulse(progress=self._layers, steps=self._steps)
