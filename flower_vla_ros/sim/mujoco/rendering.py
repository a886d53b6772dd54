"""Draws a MuJoCo scene without a display."""

import atexit
import ctypes.util
import math
import os
from functools import cache
from importlib import import_module
from typing import Any

import cv2
import mujoco
import numpy as np

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Image
from flower_vla_ros.sim.tasks import CAMERA_ASPECT, CAMERA_FOV_RAD, OVERVIEW_FOV_RAD, Layout

MAX_SIDE = 2048
_FOV_RAD = {**CAMERA_FOV_RAD, "overview": OVERVIEW_FOV_RAD}
_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}
_FIX = "Install Mesa's EGL (apt install libegl1 libgl1-mesa-dri), or install libosmesa6 and set MUJOCO_GL=osmesa."


def gl_backend() -> str:
    installed = (name for name, library in _LIBRARIES.items() if ctypes.util.find_library(library))
    if backend := os.environ.get("MUJOCO_GL", "").strip().lower() or next(installed, None):
        return backend
    raise FlowerError(f"The simulator's cameras need OpenGL, but neither libEGL nor libOSMesa was found. {_FIX}")


@cache
def _gl_context() -> Any:
    """The process's only OpenGL context. With several, OSMesa silently returns another context's image."""
    # On a few cores, Mesa's rasteriser threads cost more than they save on small images.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    backend = gl_backend()
    try:
        context = import_module(f"mujoco.{backend}").GLContext(1, 1)
        context.make_current()
    except (ImportError, AttributeError, RuntimeError, OSError) as error:
        raise FlowerError(
            f"The simulator's cameras could not start OpenGL through {backend} ({error}). {_FIX}"
        ) from None
    atexit.register(context.free)
    return context


class Renderer:
    """Renders images of one size. `fine` adds shadows, smooth edges and round shapes, for people to look at."""

    def __init__(self, model: mujoco.MjModel, width: int, height: int, *, fine: bool = False) -> None:
        if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
            raise FlowerError(f"The simulator can't render {width}x{height} pixels. Choose sides of 1 to {MAX_SIDE}.")
        _gl_context()
        self._model, self._data = model, mujoco.MjData(model)
        self._size, self._fine = (width, height), fine
        # A camera's frame that was scaled down has smooth edges, so a small one is drawn larger and scaled down too.
        self._drawn_size = (2 * width, 2 * height) if max(width, height) < 128 else self._size
        model.vis.global_.offwidth, model.vis.global_.offheight = self._drawn_size
        quality = model.vis.quality
        quality.offsamples, quality.shadowsize, quality.numslices = (4, 2048, 24) if fine else (0, 0, 8)
        quality.numstacks, quality.numquads = 2, 1
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom)
        for flag in ("REFLECTION", "SKYBOX", "HAZE"):
            self._scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = False
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = fine
        self._identities: dict[int, int] = {}
        self._options = mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def render(self, layout: Layout, positions: Floats, camera: str) -> Image:
        """`positions` are MuJoCo's qpos."""
        model, data = self._model, self._data
        model.light_dir[0], model.light_diffuse[0] = layout.light_direction, layout.light_colour
        model.light_pos[0] = model.stat.center - 2 * model.light_dir[0]
        model.vis.headlight.ambient[:] = layout.ambient
        model.geom("table").rgba[:3], model.geom("floor").rgba[:3] = layout.table_colour, layout.floor_colour
        data.qpos = positions
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        self._camera.fixedcamid = self._model.camera(camera).id
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        if self._fine:
            # A floor that casts a shadow speckles itself with it, and decoration casts none.
            next(shape for shape in self._scene.geoms if shape.type == _PLANE).category = mujoco.mjtCatBit.mjCAT_DECOR
        for eye in self._scene.camera:
            eye.frustum_near, eye.frustum_far = 0.02, 60.0
            eye.frustum_width = eye.frustum_near * math.tan(_FOV_RAD[camera] / 2)
            eye.frustum_top = eye.frustum_width / CAMERA_ASPECT
            eye.frustum_bottom = -eye.frustum_top
        return cv2.resize(self._draw(self._drawn_size), self._size, interpolation=cv2.INTER_AREA).view(np.uint8)

    def mask(self, geom: int) -> Image:
        """255 where `geom` shows in the last rendered view, and 0 elsewhere."""
        flags = self._scene.flags
        flags[mujoco.mjtRndFlag.mjRND_SEGMENT] = flags[mujoco.mjtRndFlag.mjRND_IDCOLOR] = True
        identities = self._draw(self._size)[..., 0]
        flags[mujoco.mjtRndFlag.mjRND_SEGMENT] = flags[mujoco.mjtRndFlag.mjRND_IDCOLOR] = False
        if geom not in self._identities:
            self._identities[geom] = next(shape.segid + 1 for shape in self._scene.geoms if shape.objid == geom)
        return (identities == self._identities[geom]) * np.uint8(255)

    def _draw(self, size: tuple[int, int]) -> Image:
        viewport, pixels = mujoco.MjrRect(0, 0, *size), np.empty((size[1], size[0], 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1].copy()
