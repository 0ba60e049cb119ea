import pytest
from jsonschema import Draft202012Validator

from drillyard.core.schema import takes_null

PLAIN = [{}, {"type": "null"}, {"type": "string"}, {"type": ["integer", "null"]}, {"type": ["integer", "string"]}]
PLAIN += [{"enum": ["a"]}, {"enum": ["a", None]}, {"const": 0}, {"const": None}, {"description": "null"}]


@pytest.mark.parametrize("schema", PLAIN)
def test_null_is_taken_where_jsonschema_or_openapi_takes_it(schema):
    for whole in (schema, *({"anyOf": [schema, other]} for other in PLAIN)):
        assert takes_null(whole) == Draft202012Validator(whole).is_valid(None), whole
    assert takes_null(schema | {"nullable": True})
