"""An environment of Prime Intellect's verifiers, which runs its own loop and gives its own reward."""
