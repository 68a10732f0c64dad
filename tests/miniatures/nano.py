def make(folder):
    return {"family": "nano", "blocks": 2, "heads": 4}
