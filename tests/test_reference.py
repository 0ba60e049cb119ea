from scripts.reference import pages


def test_the_manual_has_every_key_and_option_as_the_code_describes_it():
    for page, text in pages().items():
        assert page.read_text(encoding="utf-8") == text, "run scripts/reference.py"
