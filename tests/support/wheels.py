from zipfile import ZipFile


def make_wheel(directory, name, modules):
    info = f"{name}-1.dist-info"
    files = {f"{module}.py": source for module, source in modules.items()} | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    directory.mkdir(exist_ok=True)
    with ZipFile(path := directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for inside, content in files.items():
            wheel.writestr(inside, content)
    return path
