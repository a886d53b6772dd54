"""Builds a task's MuJoCo model from the robot's URDF and the scene's plain data."""

import mujoco
import numpy as np

from flower_vla_ros.sim.tasks import CAMERA_FOV_RAD, CUBE_COLOURS, CUBE_MASS_KG, CUBE_SIDE_M, Task

STEP_S = 0.01
SERVO_LAG_S = 0.03
"""Every servo's damping over its stiffness. A target that leads by this long is tracked without lag."""
BASE_JOINTS = ("base_x", "base_y", "base_yaw")
HIDDEN_GROUP = 3

_BOX = mujoco.mjtGeom.mjGEOM_BOX
# Bit masks: fingers touch cubes and the table but not each other, and cubes touch everything.
_FINGER, _CUBE, _GROUND = (1, 0), (1, 1), (0, 1)


def build_model(task: Task) -> mujoco.MjModel:
    """The actuators are those of `Robot.joints`, followed by those of `BASE_JOINTS` if the robot is mobile."""
    spec = mujoco.MjSpec.from_string(task.robot.description)
    spec.option.timestep = STEP_S
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    # Elliptic cones with stiff friction keep a held cube from creeping out of the fingers.
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.impratio = 10
    spec.option.tolerance = 1e-6
    _add_robot(spec, task)
    _add_scene(spec, task)
    model = spec.compile()
    # Damping on the joint stays implicit, and so stable, while its servo is at the effort limit.
    model.dof_damping[model.jnt_dofadr[model.actuator_trnid[:, 0]]] = model.actuator_gainprm[:, 0] * SERVO_LAG_S
    return model


def _add_robot(spec: mujoco.MjSpec, task: Task) -> None:
    for body in spec.bodies[1:]:
        body.gravcomp = 1
    for geom in spec.geoms:
        if geom.contype:
            _collide(geom, _FINGER)
            geom.group = HIDDEN_GROUP
    for joint in spec.joints:
        joint.armature = 1.0 if joint.type == mujoco.mjtJoint.mjJNT_SLIDE else 0.2
    for role in CAMERA_FOV_RAD:
        # MuJoCo's cameras look along -z with y up.
        spec.body(f"{role}_camera").add_camera(name=role, quat=(0.5, 0.5, -0.5, -0.5))

    for equality in list(spec.equalities):
        spec.delete(equality)
    for arm in task.robot.arms:
        for name in arm.joints:
            _add_servo(spec, name, 12 * spec.joint(name).actfrcrange[1])
        _add_servo(spec, arm.gripper, 1500)
        mirror = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=f"{arm.gripper}_mirror", name2=arm.gripper)
        mirror.data[:2] = 0, 1

    base = spec.body("base_link")
    base.pos = (0, 0, task.base_height_m)
    if task.robot.mobile:
        slide, hinge = mujoco.mjtJoint.mjJNT_SLIDE, mujoco.mjtJoint.mjJNT_HINGE
        for name, kind, axis in zip(BASE_JOINTS, (slide, slide, hinge), np.eye(3), strict=True):
            base.add_joint(name=name, type=kind, axis=axis)
            _add_servo(spec, name, 2e5 if kind == slide else 2e4)


def _add_servo(spec: mujoco.MjSpec, joint: str, stiffness: float) -> None:
    servo = spec.add_actuator(
        name=joint, target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT, biastype=mujoco.mjtBias.mjBIAS_AFFINE
    )
    servo.gainprm[0] = stiffness
    servo.biasprm[1] = -stiffness


def _add_scene(spec: mujoco.MjSpec, task: Task) -> None:
    world = spec.worldbody
    world.add_light(name="sun", type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, specular=(0, 0, 0))
    spec.visual.headlight.diffuse, spec.visual.headlight.specular = (0.15, 0.15, 0.15), (0, 0, 0)
    # Shadows are drawn within this box.
    spec.stat.extent, spec.stat.center = 1.6, (0.5, 0, 0.5)
    _collide(world.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(40, 40, 5)), _GROUND)
    top, *legs = task.table
    _collide(world.add_geom(name="table", type=_BOX, pos=top.centre, size=np.divide(top.size, 2)), _GROUND)
    for leg in legs:
        geom = world.add_geom(type=_BOX, pos=leg.centre, size=np.divide(leg.size, 2), rgba=(0.25, 0.25, 0.27, 1))
        _collide(geom, (0, 0))
    for colour, rgb in CUBE_COLOURS.items():
        cube = world.add_body(name=colour)
        cube.add_freejoint(name=colour)
        geom = cube.add_geom(name=colour, type=_BOX, size=[CUBE_SIDE_M / 2] * 3, mass=CUBE_MASS_KG, rgba=(*rgb, 1))
        geom.solimp[:2] = 0.98, 0.995
        geom.priority = 1
        _collide(geom, _CUBE)

    eye, centre = np.array(task.overview)
    back = (eye - centre) / np.linalg.norm(eye - centre)
    right = np.cross((0, 0, 1), back)
    world.add_camera(name="overview", pos=eye, xyaxes=(*right, *np.cross(back, right)))


def _collide(geom: mujoco.MjsGeom, masks: tuple[int, int]) -> None:
    geom.contype, geom.conaffinity = masks
