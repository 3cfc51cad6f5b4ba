from xlm_platform.settings.load import load_job


def searching(space, **search):
    return load_job({"data": {"text": "unused"}, "search": {"space": space, **search}})
