import dataclasses
import re

import pytest
from trl import GRPOConfig

from drillyard.core.errors import InputError
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.recipe import Recipe
from drillyard.training.settings import GrpoSettings


def refusal(key, value=1):
    with pytest.raises(InputError) as caught:
        load_recipe({"model": "m", "env": "ops"}, {key: value})
    return str(caught.value)


@pytest.mark.parametrize(("prefix", "table"), [("", Recipe), ("grpo.", GrpoSettings)])
def test_every_key_of_grpoconfig_gets_its_counterpart_or_has_none(prefix, table):
    for key in {field.name for field in dataclasses.fields(GRPOConfig) if field.init} - table.model_fields.keys():
        message = refusal(prefix + key)
        assert re.search(r"It is TRL's(: use|, and Drillyard has none)", message), key
        for named, field in re.findall(r"(\w+)\.(\w+)", message.partition("TRL's")[2]):
            assert field in Recipe.model_fields[named].annotation.model_fields, message


def test_the_counterpart_is_that_of_the_table():
    assert refusal("grpo.num_generations").endswith("use group_size.")
    assert refusal("num_generations").endswith("use grpo.group_size.")
    assert refusal("warmup.max_steps").endswith("use steps.")
    assert refusal("grpo.save_steps").endswith("use checkpoint.every.")


@pytest.mark.parametrize("key", ["eval.episodes", "seed", "vllm.lag", "lora.alpha", "grpo.max_turns"])
def test_true_is_not_a_number(key):
    assert "must be a number" in refusal(key, True)
