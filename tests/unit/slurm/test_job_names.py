import pytest

from snakemake_executor_plugin_oomaware.model.attempts import Identity
from snakemake_executor_plugin_oomaware.slurm.sbatch import JobName

JOB = Identity("align", {"sample": "S10", "lane": "a/b $x|%j"})


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{rule}", "align"),
        ("smk-{rule}-{wildcards.sample}", "smk-align-S10"),
        ("{wildcards}", "sample=S10,lane=a_b__x__j"),
        ("{rule}-{wildcards.other}", "align-"),
        ("{wildcards.other}", "align"),
    ],
)
def test_a_template_is_filled_with_plain_text(template, name):
    assert JobName.parse(template).of(JOB) == name


@pytest.mark.parametrize("template", ["{input}", "{rule", "{rule.__class__}", "{}"])
def test_an_unknown_field_is_refused_with_an_example(template):
    with pytest.raises(ValueError, match=r"such as \{rule\}"):
        JobName.parse(template)


def test_a_long_name_is_cut_between_characters():
    assert JobName("{wildcards.s}").of(Identity("a", {"s": "漢" * 99})) == "漢" * 50
