# Adds TensorFlow's tf.data workers to compose.yaml. Trainers must join the network
# tensoryard_default, and use tensoryard:7472 as their service.
services:
  tensoryard:
    environment:
      TENSORYARD_TENSORFLOW_LISTEN: 0.0.0.0:7472
      TENSORYARD_TENSORFLOW_RIGHTS: write:default
      TENSORYARD_ADVERTISE: tensoryard:7472

  worker:
    image: docker.io/tensorflow/tensorflow:${TENSORFLOW_VERSION:?set it to that of the trainers}
    command:
      - python
      - -c
      - |
        import socket, sys, tensorflow as tf
        service = tf.data.experimental.service
        address = socket.gethostbyname(socket.gethostname()) + ":%port%"
        service.WorkerServer(service.WorkerConfig(sys.argv[1], address, port=7473)).join()
      - tensoryard:7472
    scale: 2
    user: "7470"
    cap_drop: [ALL]
    depends_on: [tensoryard]
    restart: unless-stopped
