import zlib


def varied(task, trajectory):
    return zlib.crc32(trajectory.response.encode()) % 100 / 100
