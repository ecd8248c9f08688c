# Untried: no test applies this to a cluster. docs/deploy.md says which secrets it needs.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: ration
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: ration}
  template:
    metadata:
      labels: {app: ration}
    spec:
      automountServiceAccountToken: false
      # A Service's variables would begin with RATION_, as the flags' do.
      enableServiceLinks: false
      # Longer than --drain-delay and --shutdown-timeout together.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: tls
          secret: {secretName: ration-tls}
        - name: keys
          secret: {secretName: ration-keys}
        # Audit, export and simulate sort here.
        - name: tmp
          emptyDir: {}
      initContainers:
        # Only this container sees the owner's password.
        - name: migrate
          image: &image registry.example.com/ration:VERSION
          args: [migrate]
          envFrom:
            - secretRef: {name: ration-owner}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: ration
          image: *image
          args:
            - serve
            - --json
            - --grpc-addr=:7420
            - --http-addr=:7421
            - --metrics-addr=:7422
            - --caller-keys-file=/keys/caller
            - --admin-keys-file=/keys/admin
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
          envFrom:
            - secretRef: {name: ration-server}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: https, containerPort: 7421}
            # It needs no key, so the Service omits it.
            - {name: metrics, containerPort: 7422}
          # Over HTTPS, because the kubelet's gRPC probe cannot use TLS.
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 1
          resources:
            requests: {cpu: "1", memory: 256Mi}
          securityContext: *confined
---
apiVersion: v1
kind: Service
metadata:
  name: ration
spec:
  selector: {app: ration}
  ports:
    - {name: grpc, port: 7420, targetPort: grpc}
    - {name: https, port: 7421, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ration
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ration}
