"""Downloads real models, so that abreast and the tool that it is compared with read one copy."""

from huggingface_hub import snapshot_download

from abreast.checkpoint_files import locate


def hub_folder(name):
    """The folder of a hub model, at the commit that abreast loads.

    transformers finds the newest commit by another route, on which a mirror may name another.
    """
    files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    return snapshot_download(name, revision=locate(name).base.commit, allow_patterns=files)
