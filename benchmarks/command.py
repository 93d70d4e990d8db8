"""How much longer a `usmm` command takes than the attacks and scoring inside it. Takes the command's arguments."""

import sys
import time


def add_timer(function, spent: list[float]):
    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent.append(time.perf_counter() - start)
        return result

    return wrapper


if __name__ == "__main__":
    start, inside = time.perf_counter(), []
    # Imported once the clock runs, since imports are part of the cost.
    from usmm_lightning.cli import main
    from usmm_lightning.evaluation.evaluator import Evaluator

    Evaluator.evaluate = add_timer(Evaluator.evaluate, inside)
    main(sys.argv[1:])
    total = time.perf_counter() - start
    print(f"{total:.1f} s in all, {100 * (total / sum(inside) - 1):.1f}% more than attacks and scoring")
