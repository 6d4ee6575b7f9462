import io

from PIL import Image

from abreast.data import Rows, resolve_task


def read(data, **settings):
    task = resolve_task(data, settings)
    return list(Rows(task, None if task.source else data))


def png(colour="red", size=(4, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()
