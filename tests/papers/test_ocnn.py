import orthokit as ok


def test_the_constrained_arm_is_still_flat_after_training(tmp_path):
    table = ok.reproduce(
        "ocnn-spectrum", "smoke", epochs=8, only=["constraint"], out=tmp_path, progress=False
    ).table
    stable_ranks = {row[1]: float(row[3]) for row in table.rows}
    assert len(stable_ranks) == 2
    assert stable_ranks["Orthogonal constraint"] > 0.8 > 2 * stable_ranks["Plain"]
