# An MLflow server that asks for a password, with runs and accounts in PostgreSQL and artifacts in S3.
# Replace REGISTRY and BUCKET.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mlflow
data:
  auth.ini: |
    [mlflow]
    database_uri = postgresql+psycopg2://mlflow@mlflow-postgres/mlflow
    admin_username = admin
    default_permission = READ
    # Else each request hashes its password anew.
    auth_cache_ttl_seconds = 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would set MLFLOW_PORT, which MLflow reads, to a URL.
      containers:
        - name: mlflow
          image: REGISTRY/xlm-platform:0.1.0
          command:
            - mlflow
            - server
            - --app-name=basic-auth
            - --backend-store-uri=postgresql+psycopg2://mlflow@mlflow-postgres/mlflow
            - --artifacts-destination=s3://BUCKET/mlflow
            - --host=0.0.0.0
            - --port=5000
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
            - --workers=2
          envFrom:
            - secretRef: {name: xlm-credentials}
            # PGPASSWORD, MLFLOW_AUTH_ADMIN_PASSWORD and MLFLOW_FLASK_SERVER_SECRET_KEY.
            - secretRef: {name: mlflow}
          env:
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}  # Processes that xlm does not use.
          readinessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/mlflow, readOnly: true}
      volumes:
        - {name: config, configMap: {name: mlflow}}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  type: ClusterIP
  selector: {app: mlflow}
  ports:
    - port: 5000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mlflow-postgres
spec:
  serviceName: mlflow-postgres
  selector:
    matchLabels: {app: mlflow-postgres}
  template:
    metadata:
      labels: {app: mlflow-postgres}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: PGPASSWORD}
            - {name: PGDATA, value: /data/postgres}  # initdb refuses a volume's root, which holds lost+found.
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=mlflow]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow-postgres
spec:
  type: ClusterIP
  selector: {app: mlflow-postgres}
  ports:
    - port: 5432
