"""What a person sees of a run: the terminal, notebooks, trackers and the HTML report."""
