# Everything is installed in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

# A sourced ROS 2 is used as it is. Without one, it comes from wheels.
ROS := $(or $(ROS_DISTRO),wheels)
ROS_EXTRA := $(if $(ROS_DISTRO),,ros,)
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test test-full-size lint

demo: .venv/demo.installed
	$(BIN)/flower-vla demo

test: .venv/dev.installed
	$(BIN)/pytest

test-full-size: .venv/dev.installed
	$(BIN)/pytest -m full_size

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ros-$(ROS):
	$(PYTHON) -m venv --clear $(if $(ROS_DISTRO),--system-site-packages) .venv
	touch $@

.venv/demo.installed: .venv/ros-$(ROS) setup.py constraints.txt
	$(INSTALL) ".[$(ROS_EXTRA)model,sim]"
	touch $@

.venv/dev.installed: .venv/ros-$(ROS) setup.py constraints.txt
	$(INSTALL) ".[$(ROS_EXTRA)dev]" $(if $(ROS_DISTRO),,ros-test-msgs==2.3.0)
	touch $@ .venv/demo.installed
