PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA GPU the CUDA libraries are installed too, and with KERAS_BACKEND=jax, JAX.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo cuda)
EXTRA := $(if $(filter jax,$(KERAS_BACKEND)),jax$(CUDA:%=-%),$(CUDA))
READY := .venv/.ready$(EXTRA:%=-%)

.PHONY: report paper results test lint test-notebooks test-faults test-slurm benchmark notebooks

report: $(READY)  ## the quick study and its two baselines, offline
	@$(BIN)/snapens run params/quick.yaml -p strategy '[snapshot, single, independent]' --jobs 2

paper: $(READY)  ## the full-size study; it needs a GPU, and resumes if it is stopped
	@$(BIN)/snapens run params/paper.yaml

results: $(READY)  ## the report on the committed runs, without training
	@$(BIN)/snapens report results

test: $(READY)
	$(MAKE) -j 3 lint test-notebooks .venv-jax/.ready
	$(BIN)/pytest -n 2 --dist worksteal -q
	KERAS_BACKEND=jax .venv-jax/bin/pytest -n 2 --dist worksteal -q tests/test_driver.py tests/test_keras_models.py

test-notebooks: $(READY)
	$(BIN)/pytest -q --nbval --nbval-current-env notebooks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-faults: $(READY)  ## more seeded kills, eight jobs at once, and an install from git
	$(BIN)/pytest -q -m slow

test-slurm: $(READY)  ## as root, with Debian's slurmctld, slurmd, slurm-client and munge
	tests/with_slurm.sh $(BIN)/pytest -q -m slurm

benchmark: $(READY) .venv-jax/.ready $(if $(TORCH_PYTHON),,.venv-torch/.ready)  ## PARTS="training scoring ..." picks some
	$(BIN)/python -m benchmarks $(PARTS)

notebooks: $(READY)  ## execute the notebooks in place, as they are committed, and redraw the README's figure
	JPY_SESSION_NAME=make $(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		notebooks/*.ipynb
	$(BIN)/jupyter nbconvert --coalesce-streams --inplace notebooks/*.ipynb
	$(BIN)/snapens report results && cp results/report/verdicts.png docs/

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt uv
	$(BIN)/uv pip install -q --compile-bytecode -p .venv -c constraints.txt -e '.[test$(EXTRA:%=,%)]'
	touch $@

# Everything but TensorFlow, whose requirement is overridden by one that never applies.
.venv-jax/.ready: $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python .venv-jax
	echo 'tensorflow; python_version < "3"' > .venv-jax/overrides.txt
	$(BIN)/uv pip install -q --compile-bytecode -p .venv-jax -c constraints.txt --overrides .venv-jax/overrides.txt -e '.[jax]' \
		hypothesis pytest pytest-xdist
	touch $@

.venv-torch/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install -q -r benchmarks/requirements.txt
	.venv-torch/bin/pip install -q --no-deps torchensemble==0.2.0  # it asks for torchvision, but does not use it
	touch $@
