"""Mutates the structure of a JSON value, which byte mutations rarely leave valid."""

from copy import deepcopy

EDGE_VALUES = (None, True, 0, 1.5, "", " ", "{}", "null", "\ud800", [], {}, [[]], [{}])


def list_slots(value):
    """Return the container and the key or index of each value nested in `value`."""
    if not isinstance(value, dict | list):
        return []
    keys = value if isinstance(value, dict) else range(len(value))
    return [slot for key in keys for slot in [(value, key), *list_slots(value[key])]]


def mutate_json(value, rng):
    """Delete, replace or add one value inside `value`, in place."""
    slots = list_slots(value)
    if not slots:
        return
    container, key = rng.choice(slots)
    # Prefer a donor of the same kind, such as another role or another item.
    similar_slots = [slot for slot in slots if slot[1] == key]
    donor_container, donor_key = rng.choice(rng.choice([slots, similar_slots]))
    donor = deepcopy(donor_container[donor_key])
    match rng.choice(["delete", "edge", "replace", "add"]):
        case "delete":
            del container[key]
        case "edge":
            container[key] = deepcopy(rng.choice(EDGE_VALUES))
        case "replace":
            container[key] = donor
        case "add" if isinstance(container, list):
            container.insert(key, deepcopy(rng.choice(container)))
        case "add":
            container[str(donor_key)] = donor
