"""What the operator gives a pod, and the pod relies on."""

TRAINER_PORT = 9400  # /metrics and /progress, on rank 0
RENDEZVOUS_PORT = 29500
GENERATION_PORT = 8000
ENVIRONMENT_PORT = 8100
GRACE_SECONDS = 300  # for a trainer to finish its update and save

# Environment variables
JOB_FILE = "RLJOB_FILE"
OUTPUT = "RLJOB_OUTPUT"
CONFIG_MAPS = "RLJOB_CONFIG_MAPS"  # a folder with one folder for each ConfigMap
REWARD_MODELS = "RLJOB_REWARD_MODELS"  # a folder with one model for each fromJob
POLICY_RUNS = "RLJOB_POLICY_RUNS"  # a folder with the run folder of each other fromJob, until it has a checkpoint
RESUME_FROM = "RLJOB_RESUME_FROM"  # the run folder of resumeFrom.job, until this job has a checkpoint of its own
REPORT_FILE = "RLJOB_REPORT_FILE"
TOKEN = "RLJOB_TOKEN"
ADDRESS = "RLJOB_ADDRESS"  # the one address that this pod's servers bind
WORKER = "RLJOB_WORKER"
POD_INDEX = "RLJOB_POD_INDEX"
LEADER = "RLJOB_LEADER"  # host:port at which the ranks meet
GENERATION = "RLJOB_GENERATION"  # host:port,...; a host may resolve to many replicas
TEACHER = "RLJOB_TEACHER"  # like GENERATION
ENVIRONMENT = "RLJOB_ENVIRONMENT"  # host:port, which resolves to the environment's pods. Unset, it has none
ENVIRONMENT_FILE = "RLJOB_ENVIRONMENT_FILE"  # spec.environment, which is all that those pods are told of the job
JOB_ID = "RLJOB_ID"  # those pods play only for a trainer that names it
CHECKED = "RLJOB_CHECKED"  # a file that the trainer makes once the data and rewards have passed. vLLM waits for it
PORT = "RLJOB_PORT"
CPUS = "RLJOB_CPUS"  # what the container requests, rounded up; 0 if it requests none
COMPILE_CACHE = "RLJOB_COMPILE_CACHE"  # a folder on the volume, for archives of compiled kernels
MEMORY_LIMIT = "RLJOB_MEMORY_LIMIT"  # in bytes: the container's limit, or else all that its node offers

JOB_RECORD = "job.json"  # in the run folder
ALLOWANCE = "allowance.json"  # beside JOB_FILE, for a job with a budget
