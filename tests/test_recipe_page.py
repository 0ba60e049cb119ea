from scripts.recipe_keys import PAGE, page


def test_the_manual_has_every_key_as_the_code_describes_it():
    assert PAGE.read_text(encoding="utf-8") == page(), "run scripts/recipe_keys.py"
    assert "| None" not in page()
