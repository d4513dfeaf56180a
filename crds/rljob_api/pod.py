"""This module names the ports, environment variables and files that the operator gives a pod."""

TRAINER_PORT = 9400  # Rank 0 serves /metrics and /progress on this port.
RENDEZVOUS_PORT = 29500
GENERATION_PORT = 8000
ENVIRONMENT_PORT = 8100
SANDBOX_PORT = 8200  # A sandbox pod's supervisor serves on this port.
DEMAND_PORT = 9401  # On this port, the orchestrator tells the operator which sandbox pods it wants.
DEMAND_ROUTE = "/sandboxes"
GRACE_SECONDS = 300  # A trainer has this long to finish its update and save a checkpoint.

# The constants in this block are the names of environment variables.
JOB_FILE = "RLJOB_FILE"
OUTPUT = "RLJOB_OUTPUT"  # This variable names the run folder or, for a run in a bucket, its working copy.
WORKING_COPIES = "RLJOB_WORKING_COPIES"  # This variable names the folder for working copies of other bucket folders.
# This variable maps the names of other jobs to bucket addresses, as JSON. An entry takes the place of that job's
# folder in REWARD_MODELS or POLICY_RUNS.
JOBS_IN_BUCKETS = "RLJOB_JOBS_IN_BUCKETS"
# This variable is set if the operator has seen a checkpoint of this job, so that an emptied bucket is noticed.
HAS_SAVED = "RLJOB_HAS_SAVED"
ATTEMPT = "RLJOB_ATTEMPT"  # The attempt's number keeps an old attempt that starts late out of the run's bucket.
GRACE = "RLJOB_GRACE_SECONDS"  # This variable holds the seconds from the pod's SIGTERM until the pod is killed.
CONFIG_MAPS = "RLJOB_CONFIG_MAPS"  # This variable names a folder with one subfolder for each ConfigMap.
REWARD_MODELS = "RLJOB_REWARD_MODELS"  # This variable names a folder with one model for each reward that has fromJob.
# This variable names a folder with the run folders of the jobs in model.fromJob and the teacher's fromJob. It is set
# only until this job has a checkpoint.
POLICY_RUNS = "RLJOB_POLICY_RUNS"
# This variable names the run folder of resumeFrom.job. It is set only until this job has a checkpoint.
RESUME_FROM = "RLJOB_RESUME_FROM"
REPORT_FILE = "RLJOB_REPORT_FILE"
TOKEN = "RLJOB_TOKEN"
ADDRESS = "RLJOB_ADDRESS"  # The pod's servers bind only the address in this variable.
WORKER = "RLJOB_WORKER"
POD_INDEX = "RLJOB_POD_INDEX"
LEADER = "RLJOB_LEADER"  # The trainer's ranks meet at the host:port in this variable.
# This variable lists the vLLM servers as host:port,host:port. One host may resolve to many replicas.
GENERATION = "RLJOB_GENERATION"
TEACHER = "RLJOB_TEACHER"  # This variable lists the teacher's servers, in the same form as GENERATION.
# This variable holds a host:port that resolves to the environment's pods. It is unset if the job has no such pods.
ENVIRONMENT = "RLJOB_ENVIRONMENT"
# This variable names a file with the environments and the packages, which is all that environment pods are told.
ENVIRONMENT_FILE = "RLJOB_ENVIRONMENT_FILE"
JOB_ID = "RLJOB_ID"  # Environment pods serve only a trainer that presents the ID in this variable.
# If the operator makes sandbox pods for the job, this variable holds the attempt's number.
SANDBOXES = "RLJOB_SANDBOXES"
SANDBOX_KEY = "RLJOB_SANDBOX_KEY"  # A sandbox pod serves only callers that present the key in this variable.
# This variable names a file that the trainer creates once the data and rewards have passed its checks. vLLM waits for
# that file. A pod that shares no disk with the trainer gets the file's address in the bucket.
CHECKED = "RLJOB_CHECKED"
# This variable names the manifest's folder, which may also hold the user's modules in a run without a cluster.
MANIFEST_FOLDER = "RLJOB_MANIFEST_FOLDER"
PORT = "RLJOB_PORT"
# This variable holds the container's CPU request, rounded up, or 0 if the container has no request.
CPUS = "RLJOB_CPUS"
# This variable names a folder, on the volume or in the bucket, that holds archives of compiled kernels.
COMPILE_CACHE = "RLJOB_COMPILE_CACHE"
# This variable holds the container's memory limit in bytes or, without a limit, all the memory that the node offers.
MEMORY_LIMIT = "RLJOB_MEMORY_LIMIT"

JOB_RECORD = "job.json"  # This file in the run folder records the job's spec.
BUDGET_DEADLINE_FILE = "allowance.json"  # This file is beside JOB_FILE, and has the deadline of a job with a budget.
