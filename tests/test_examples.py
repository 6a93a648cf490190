import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_naive_learners_show_the_reviews_table():
    main = runpy.run_path(str(EXAMPLES / "naive_learners.py"))["main"]
    results, corners = main(["--seeds", "1", "--epochs", "5", "--out", "picture.png"])
    finetune, task_models, gaussian = (runs["random"][0] for runs in results.values())
    assert min(finetune[0], task_models[0], gaussian[0]) > 95  # all are plastic
    assert finetune[3] > 90 and task_models[1] == task_models[0] and gaussian[3] < 5
    assert finetune[2] < 30 < task_models[2] < 80 < gaussian[2]
    assert corners["sides"] < 65 < 95 < corners["diagonals"]
    assert Path("picture.png").exists()
