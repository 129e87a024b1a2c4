from dataclasses import replace

from snakemake_executor_plugin_oomaware.store.history import read_records
from snakemake_executor_plugin_oomaware.store.packs import PackRecord, read_packs, write_pack

PACK = PackRecord("one", "7_1", 400, 2, held_s=10.5, idle_s=3.5, ended=1000.0)


def test_a_pack_belongs_to_the_run_that_submitted_it_and_damage_costs_only_its_line(tmp_path):
    adopted, later = replace(PACK, slurm_id="8"), replace(PACK, run_id="two")
    (tmp_path / "one.one.packs").write_bytes(b'{"run_id": 3}\n\xff\n')
    write_pack(tmp_path, "one", PACK)
    write_pack(tmp_path, "two", adopted)
    write_pack(tmp_path, "two", later)

    assert list(read_packs(tmp_path, "one")) == [PACK, adopted]
    assert list(read_packs(tmp_path)) == [PACK, adopted, later]
    assert list(read_records(tmp_path)) == list(read_packs(tmp_path / "missing")) == []
