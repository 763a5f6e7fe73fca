"""What makes a study unfit to run, whichever party looks at it."""

from protocols.limits import MAX_FEATURES, MAX_REPLY_BYTES
from protocols.privacy.noise import MAX_SKELLAM_SCALE
from protocols.privacy.secure_sum import reply_bytes
from protocols.study import plan
from protocols.study.settings import Settings
from protocols.study.study import Study


def plan_problems(study: Study) -> list[str]:
    """Where the study would not keep its own promise, or could not be carried out."""
    privacy, found = study.privacy, []
    if (cost := plan.cost(study.plan, study.delta)) > privacy.epsilon:
        found.append(f"The plan costs ε = {cost:.4g}, more than the {privacy.epsilon:g} it states.")
    if study.method.mechanism not in ("laplace", "skellam"):
        found.append(f"{study.method.mechanism} needs counts without noise, which are never sent.")
    releases = (step.release for step in study.plan)
    if any(each.noise == "skellam" and each.scale > MAX_SKELLAM_SCALE for each in releases):
        found.append("This much Skellam noise cannot be drawn. Raise ε or use Laplace noise.")
    if (features := len(study.encoding.names)) > MAX_FEATURES:  # which keeps their sums exact
        found.append(f"The encoding has {features:,} features; the limit is {MAX_FEATURES:,}.")
    largest = max(reply_bytes(step.size) for step in study.plan)
    if largest > MAX_REPLY_BYTES and (study.coordinator or study.running.engine == "superlink"):
        found.append(
            f"A reply would have {largest / 2**20:,.1f} MiB, and the limit is "
            f"{MAX_REPLY_BYTES // 2**20} MiB. Use fewer queries a round, classes or columns."
        )
    return found


def simulation_only(study: Settings) -> list[str]:
    """What a simulation may do, and a deployment may not."""
    privacy, found = study.privacy, []
    if study.running.seed is not None:
        found.append("The study has a seed. Only a simulation may have one.")
    if study.method.queries == "pool" and not (privacy.pool_shareable or study.method.validate):
        found.append(
            "The study must either set pool_shareable = true, since the pool's values reach the "
            'hospitals, or set queries = "synthetic". The options are --pool-shareable and '
            "--queries synthetic."
        )
    return found
