.PHONY: torture torture-lab

# SEED repeats a run.
torture:
	go test ./torture -count 1 -timeout 1h -v -long $(if $(SEED),-seed $(SEED))

# Needs root. The script through the ibverbs provider, and on Ceph.
torture-lab:
	lab/build >/dev/null
	lab/run torture/lab.sh
