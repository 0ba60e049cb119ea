"""The pools that an organisation is drawn from. The words are short because a small model copies them."""


def _pool(words: str) -> tuple[str, ...]:
    return tuple(words.split())


SERVICES = _pool("checkout search billing login mail chat maps video photos orders reports upload profile feed store")
LABELS = _pool("defect fault error issue broken flaw repair patch problem quality review support risk failure task fix")
PRIORITIES = tuple(f"P{level}" for level in range(10))
PEOPLE = _pool("maya sam ben tom ana max kim dan eva leo ian joe amy ali ray lee tim ada ron pat jan ken mia ted")
TEAMS = _pool("oak pine river stone cloud iron maple coral amber delta north south")
HEADINGS = _pool("Shipped Released Live Launched Delivered Update News Changes Ready Fresh Published Latest")

CHANNEL_STEMS = _pool("pay web app core data shop cart net api site home edge base hub lab red blue green gold star")
CHANNEL_ENDINGS = _pool("bugs bug dev ops help team")

# What a runbook calls a symptom, and the ways in which a report describes it.
SYMPTOMS = {
    "timeouts": ("the page times out", "saving times out", "requests time out"),
    "crashes": ("the app crashes", "it crashes on start", "the editor crashes"),
    "wrong data": ("the total is wrong", "the dates are wrong", "the names are wrong"),
    "bad layout": ("the layout is off", "the buttons overlap", "the text is cut off"),
    "denied access": ("access is denied", "admins are locked out", "valid keys are refused"),
}
IMPACTS = ("all users", "paying users", "one user", "staff only")

PUBLIC_TYPES = _pool("feat fix perf docs")
COMMIT_TYPES = (*PUBLIC_TYPES, "chore", "test")
VERBS = _pool("update rework simplify tune split rename extend trim")
PARTS = _pool("cache queue parser index client filter schema router form export")
