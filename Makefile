# Each target does its own set-up, in .venv, from the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
GENERATOR := grpcio-tools==1.76.0  # the floors of grpcio and protobuf in setup.cfg follow from it

.PHONY: demo test test-processes test-computing lint protos soak seeds fuzz constraints
.PHONY: edge-wheels server-wheels

demo: .venv/installed
	$(BIN)/cirloc demo

# The tests that only compute run beside those with real processes, and give way to them.
COMPUTING := tests/training tests/virtual tests/test_released_files.py

# TensorFlow's further threads would only spin, and take the processor from the other group.
test: export TF_NUM_INTRAOP_THREADS := 1
test: export TF_NUM_INTEROP_THREADS := 1
test: .venv/installed
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --jobs 2 --keep-going --output-sync test-processes test-computing
endif

test-processes:
	$(BIN)/pytest $(addprefix --ignore ,$(COMPUTING))

test-computing:
	nice $(BIN)/pytest --timeout 900 $(COMPUTING)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/installed
	$(BIN)/pytest tests/faults/soak.py -s

seeds: .venv/installed
	$(BIN)/python -m tests.virtual $(ARGS)

fuzz: .venv/installed
	FUZZ_INPUTS=1000000 $(BIN)/pytest tests/shared/test_fuzz.py --timeout 0

protos: $(BIN)/uv
	$(BIN)/uv run --no-project --isolated --python $(BIN)/python --with $(GENERATOR) \
		python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos \
		--grpc_python_out=protos protos/cirloc_protos/cirloc.proto

# backports.strenum 1.3 is only for Python 3.10 and older, which pip heeds and uv does not.
# On ARM with Python 3.11, the interpreter may be tflite-runtime, which needs numpy 1.
NOT_TFLITE := platform_machine not in "armv7l armv8l aarch64" or python_version != "3.11"
constraints: $(BIN)/uv
	echo 'backports.strenum<1.3' | $(BIN)/uv pip compile setup.cfg --extra dev --constraints - \
		--python $(BIN)/python --quiet --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt
	sed -i '/^numpy==/s/$$/; $(NOT_TFLITE)/' constraints.txt

# All that a host like this one needs. setuptools would also pack what an older build left behind.
server-wheels: EXTRA := [central]
edge-wheels server-wheels: $(BIN)/uv
	rm -rf build $@
	$(BIN)/pip wheel --quiet -c constraints.txt --wheel-dir $@ '.$(EXTRA)'

.venv/installed: $(BIN)/uv setup.cfg constraints.txt
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[dev]'
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# Use the system's certificates, as pip does, so that a company's package mirror works.
export UV_SYSTEM_CERTS := true
